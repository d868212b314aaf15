"""Where the values of two models part: `cases` judges the outputs, and `search` finds the tensor to blame."""
