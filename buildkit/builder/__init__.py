"""From a recipe and a profile to a tested wheel."""
