"""Training, calibration and evaluation of the bundled models.

Training the DNN-CRF and comparing classifiers need the `train` extra (torch and scikit-learn).
"""
