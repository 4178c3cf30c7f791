"""Dynamic latent features, learnt without labels. See docs/latent.md.

Equation numbers in this package are those of Y. Ma, *Extracting Dynamic Latent Feature with Bayesian
Approaches for Process Data Analysis*, chapters 3 to 5.
"""
