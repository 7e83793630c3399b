# From COCO annotations, class 0 is the background and the categories follow.
_BASE_: base.yaml
MODEL:
  META_ARCHITECTURE: SemanticSegmentor
