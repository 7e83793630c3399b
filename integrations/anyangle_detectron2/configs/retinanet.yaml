_BASE_: base.yaml
MODEL:
  META_ARCHITECTURE: RetinaNet
  BACKBONE:
    NAME: build_anyangle_retinanet_timm_fpn_backbone
  ANYANGLE:
    TIMM:
      OUT_FEATURES: [res3, res4, res5]
  FPN:
    IN_FEATURES: [res3, res4, res5]
  ANCHOR_GENERATOR:
    SIZES: [[32, 40.3, 50.8], [64, 80.6, 101.6], [128, 161.3, 203.2], [256, 322.5, 406.4], [512, 645.1, 812.7]]
  RETINANET:
    SMOOTH_L1_LOSS_BETA: 0.0
SOLVER:
  BASE_LR: 0.01
