# A bbox is [centre x, centre y, width, height, degrees anticlockwise].
_BASE_: faster_rcnn.yaml
MODEL:
  PROPOSAL_GENERATOR:
    NAME: RRPN
  ANCHOR_GENERATOR:
    NAME: RotatedAnchorGenerator
    ANGLES: [[-60, 0, 60]]
  RPN:
    BBOX_REG_WEIGHTS: [1.0, 1.0, 1.0, 1.0, 1.0]
  ROI_HEADS:
    NAME: RROIHeads
  ROI_BOX_HEAD:
    POOLER_TYPE: ROIAlignRotated
    BBOX_REG_WEIGHTS: [10.0, 10.0, 5.0, 5.0, 5.0]
