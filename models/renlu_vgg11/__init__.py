"""VGG11 with every ReLU replaced by Renlu, classifying images."""
