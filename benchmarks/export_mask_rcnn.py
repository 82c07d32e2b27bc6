"""Exports torchvision's whole Mask R-CNN, with seeded weights, to the path given.

Needs `pip install torch torchvision onnx`, best in an environment of its own.
"""

import sys

import torch
from torchvision.models.detection import maskrcnn_resnet50_fpn

SHORT_SIDE, LONG_SIDE = 320, 533  # images are resized to fit
BACKGROUND_BIAS = 10.0


def calibrate(model, image):
    """Make the number of detections follow an image's contrast.

    With no biases, every activation is proportional to the contrast. The layers that give logits and box
    offsets are scaled to sensible ranges, and a class is detected once its logit overcomes the background's.
    """
    for name, parameter in model.named_parameters():
        if name.endswith("bias"):
            parameter.zero_()
    rpn, heads = model.rpn.head, model.roi_heads
    spreads = {
        rpn.cls_logits: 1.0,
        rpn.bbox_pred: 0.2,
        heads.box_predictor.cls_score: 5.0,
        heads.box_predictor.bbox_pred: 1.0,
        heads.mask_predictor.mask_fcn_logits: 2.0,
    }

    def rescale(layer, _, output):
        factor = spreads.pop(layer) / output.std() if layer in spreads else 1.0
        layer.weight *= factor
        return output * factor

    hooks = [layer.register_forward_hook(rescale) for layer in spreads]
    model([image])
    for hook in hooks:
        hook.remove()
    heads.box_predictor.cls_score.bias[0] = BACKGROUND_BIAS


@torch.no_grad()
def export(path):
    torch.manual_seed(0)
    model = maskrcnn_resnet50_fpn(
        weights=None, weights_backbone=None, min_size=SHORT_SIDE, max_size=LONG_SIDE, image_mean=[0.5] * 3
    ).eval()
    image = torch.rand(3, 300, 400)
    calibrate(model, image)
    torch.onnx.export(
        model,
        ([image],),
        path,
        opset_version=17,
        dynamo=False,
        input_names=["image"],
        output_names=["boxes", "labels", "scores", "masks"],
        dynamic_axes={"image": [1, 2], "boxes": [0], "labels": [0], "scores": [0], "masks": [0, 2, 3]},
    )


if __name__ == "__main__":
    export(sys.argv[1])
