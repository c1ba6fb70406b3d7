# Every setting at its default: the paper's model with the Keras port's recipe, on `digits`.
seed: 0
