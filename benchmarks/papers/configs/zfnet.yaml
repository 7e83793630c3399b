# Table 2 and Figures 3 to 5. The full protocol is for ImageNet, with its validation images as `test`.
experiment: zeiler_fergus
protocols:
  full: &full
    precision: fp32
    variants: [zfnet, zfnet_s, zfnet_srf, zfnet_p, zfnet_ps, zfnet_psr_full, zfnet_psr_half, zfnet_psrf]
    network: {model_name: VARIANT, weight_init: paper}
    images: {side: 256, in_memory: false}
    augmentation: {side: 224}
    # The paper gives no length, schedule or weight decay. These are our choices.
    training: &training
      {epochs: 70, batch_size: 128, optimiser: momentum, lr: 0.2, warmup: 0.0, weight_decay: 0.0005,
       label_smoothing: 0.0}
  reduced:
    <<: *full
    precision: bf16
    network: {model_name: small_zfnet, variant: VARIANT, width: 0.125}
    images: {side: 32}
    augmentation: {side: 28}
    training: {<<: *training, epochs: 4, lr: 0.02, warmup: 0.1}
    watched_images: 2000
    audited_images: 500
# The paper's top-1 and top-5 error, in %.
paper:
  imagenet:
    zfnet: [37.72, 15.81]
    zfnet_s: [37.19, 15.69]
    zfnet_srf: [36.60, 15.28]
    zfnet_p: [37.15, 15.62]
    zfnet_ps: [36.51, 15.40]
    zfnet_psr_full: [36.22, 15.23]
    zfnet_psr_half: [36.08, 15.10]
    zfnet_psrf: [35.97, 15.06]
