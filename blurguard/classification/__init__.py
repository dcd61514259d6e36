"""Subject or passer-by: features, the DNN-CRF, the logistic model on top of it, and the policy."""
