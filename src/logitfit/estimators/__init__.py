"""scikit-learn's protocol: check input, encode labels, warn, and set attributes."""
