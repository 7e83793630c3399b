_BASE_: faster_rcnn.yaml
MODEL:
  MASK_ON: True
  ROI_MASK_HEAD:
    NUM_CONV: 4
