# What the other configs share: timm's ResNet-50 in a four-view ensemble under an FPN, trained at any angle.
# The schedule is Detectron2's 1x for COCO. A small data set needs far fewer steps.
VERSION: 2
MODEL:
  PIXEL_MEAN: [123.675, 116.28, 103.53]
  PIXEL_STD: [58.395, 57.12, 57.375]
  BACKBONE:
    NAME: build_anyangle_timm_fpn_backbone
  ANYANGLE:
    TIMM:
      NAME: resnet50.tv_in1k  # The a1 weights are larger, and under frozen norms SGD hardly moves them.
    FME:
      ENABLED: True
  FPN:
    IN_FEATURES: [res2, res3, res4, res5]
INPUT:
  FORMAT: RGB
  MASK_FORMAT: bitmask  # Takes both polygons and run-length masks.
  MIN_SIZE_TRAIN: [640, 672, 704, 736, 768, 800]
  RANDOM_FLIP: none  # A mirror swaps the meaning of some labels.
  RANDOM_ROTATION: any
DATALOADER:
  FILTER_EMPTY_ANNOTATIONS: False
SOLVER:
  IMS_PER_BATCH: 16
  BASE_LR: 0.02
  MAX_ITER: 90000
  LR_SCHEDULER_NAME: WarmupCosineLR  # It follows MAX_ITER, as the warm-up does, so one key shortens the run.
