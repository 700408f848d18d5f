"""Small models, each written in the manner of a published kind, idioms and all."""
