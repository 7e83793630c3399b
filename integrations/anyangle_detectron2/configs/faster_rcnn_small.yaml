# A first detector that trains in minutes on a CPU: a plain ResNet-18 under narrow heads, on images 320 pixels high.
_BASE_: faster_rcnn.yaml
MODEL:
  ANYANGLE:
    TIMM:
      NAME: resnet18.a1_in1k
      OUT_FEATURES: [res3, res4]
    FME:
      ENABLED: False
  FPN:
    IN_FEATURES: [res3, res4]
    OUT_CHANNELS: 64
    NORM: GN
  ANCHOR_GENERATOR:
    SIZES: [[24, 56], [88, 144]]
  RPN:
    IN_FEATURES: [p3, p4]
    BATCH_SIZE_PER_IMAGE: 64
    PRE_NMS_TOPK_TRAIN: 200
    POST_NMS_TOPK_TRAIN: 100
    PRE_NMS_TOPK_TEST: 200
    POST_NMS_TOPK_TEST: 100
  ROI_HEADS:
    IN_FEATURES: [p3]
    BATCH_SIZE_PER_IMAGE: 64
    POSITIVE_FRACTION: 0.5
  ROI_BOX_HEAD:
    FC_DIM: 256
    POOLER_SAMPLING_RATIO: 1
    CLS_AGNOSTIC_BBOX_REG: True
INPUT:
  MIN_SIZE_TRAIN: [320]
  MIN_SIZE_TEST: 320
  RANDOM_ROTATION: none
DATALOADER:
  NUM_WORKERS: 0
SOLVER:
  IMS_PER_BATCH: 2
  MAX_ITER: 600
  CLIP_GRADIENTS:
    ENABLED: True
    CLIP_TYPE: norm
