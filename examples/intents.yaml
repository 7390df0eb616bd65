# Sorts customers' messages:  jobsdk submit examples/intents.yaml
model: distilbert/distilbert-base-uncased
data: intents.csv
eval_share: 0.2
epochs: 10
learning_rate: 1e-4
