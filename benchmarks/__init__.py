"""The kit beside its peers. Run each module with nothing else running."""
