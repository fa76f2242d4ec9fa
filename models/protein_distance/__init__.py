"""From a protein sequence to coordinates, trained on the distances between residues."""
