"""The checks of `saltgate doctor`. None of them changes anything."""
