# Tags people, places and firms:  jobsdk submit examples/entities.yaml
model: FacebookAI/xlm-roberta-base
data: entities.conll
eval_share: 0.2
epochs: 20
learning_rate: 5e-5
early_stopping_patience: 2
