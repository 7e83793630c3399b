_BASE_: faster_rcnn.yaml
MODEL:
  KEYPOINT_ON: True
  ROI_KEYPOINT_HEAD:
    MIN_KEYPOINTS_PER_IMAGE: 0  # Keeps the images that hold no object.
