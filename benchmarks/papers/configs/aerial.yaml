# RSSCN7, in a folder for each class. A method's length counts in the steps of its size. Seed 0 picks its rate.
experiment: methods
protocols:
  full: &full
    precision: bf16
    task: scenes
    network: {model_name: resnet18.a1_in1k, pretrained: true}
    augmentation: {side: 128, padding: 12, flip: true}
    training: {batch_size: 32}  # The rest are the defaults of `anyangle train`.
    rates: [0.0003, 0.001, 0.003]
    methods:
      plain: {title: plain, tests: [as trained, ttach, Route(by=agreement)]}
      long:
        title: plain, 4× the steps
        length: 4
        tests: [as trained, ttach, Route(by=agreement), "Route(views=d4, by=agreement)"]
      content: {title: content routing, recipes: [Route(by=content)]}
      pooled: {title: FRPC with split dropout, recipes: [FRPC, SDropout(p=0.2)]}
      max: {title: FME max, recipes: [FME]}
      mean: {title: FME mean, recipes: [FME(reduce=mean)]}
      max_last: {title: FME max in the last quarter, recipes: [FME], training: &last {ensemble_share: 0.25}}
      mean_last: {title: FME mean in the last quarter, recipes: [FME(reduce=mean)], training: *last}
      each: {title: a loss on each of four views, copies: 4, tests: [ttach]}
      two:
        title: FME mean of two views, 2× the steps
        length: 2
        recipes: ["FME(views=c2, reduce=mean)"]
        tests: [FME(reduce=mean)]
      eight: {title: "FME mean of eight views, ½ the steps", length: 0.5, recipes: ["FME(views=d4, reduce=mean)"]}
    sizes:
      - {shots: 10, steps: 100, rows: &all [plain, long, content, pooled, max, mean, max_last, mean_last, each, two, eight]}
      - {shots: 100, steps: 420, rows: &main [plain, long, content, pooled, max, mean, max_last, mean_last]}
  reduced: &reduced
    <<: *full
    augmentation: {side: 64, padding: 6, flip: true}
    rates: [0.001, 0.003]
    sizes:
      - {shots: 100, steps: 128, rows: *main}
  few:
    <<: *reduced
    precision: fp32
    sizes:
      - {shots: 10, steps: 48, rows: *all}
