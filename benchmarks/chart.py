#!/usr/bin/env python3
"""Draw the output of race.py as an SVG chart: `python chart.py < race.txt > speed-ups.svg`."""

import re
import sys

LEFT, ROW, UNIT, LONGEST = 130, 24, 130, 4.0  # pixels, and the speed-up at which a bar is cut off


def main() -> None:
    found = re.findall(r"^(\w+) .* ms .* (\d+\.\d+)$", sys.stdin.read(), re.MULTILINE)
    rows = sorted(((float(speedup), name) for name, speedup in found), reverse=True)
    width, height = LEFT + LONGEST * UNIT + 70, ROW * (len(rows) + 3)
    frame = f'width="{width}" height="{height}" font-family="sans-serif" font-size="13"'
    print(f'<svg xmlns="http://www.w3.org/2000/svg" {frame}>')
    print('<rect width="100%" height="100%" fill="white"/>')
    title = "Speed-up over the faster of ONNX Runtime and OpenVINO"
    print(f'<text x="10" y="{ROW}" font-weight="bold">{title}</text>')
    for index, (speedup, name) in enumerate(rows):
        y, length = ROW * (index + 1.6), min(speedup, LONGEST) * UNIT
        print(f'<text x="{LEFT - 8}" y="{y + 13:.0f}" text-anchor="end">{name}</text>')
        print(f'<rect x="{LEFT}" y="{y:.0f}" width="{length:.0f}" height="17" fill="#c2571a"/>')
        label = f"{speedup:.2f}" + (" (cut)" if speedup > LONGEST else "")
        print(f'<text x="{LEFT + length + 5:.0f}" y="{y + 13:.0f}">{label}</text>')
    print(f'<path d="M{LEFT + UNIT} {ROW * 1.4:.0f}V{height - ROW}" stroke="black" stroke-dasharray="4 3"/>')
    print(f'<text x="{LEFT + UNIT}" y="{height - 8}" text-anchor="middle">as fast as the peer</text>\n</svg>')


if __name__ == "__main__":
    main()
