"""What build_zoo.py and build_field_zoo.py build.

A builder writes a model to a path, and gives the inputs of its cases. They are in vision.py, detection.py,
text.py, small.py and field.py, and draw on inputs.py and exporting.py. building.py runs them.
"""

import peers  # noqa: F401 (it turns telemetry off)
