"""Small models, each written in the manner of a published kind. Their idioms are the point, not their style."""
