"""Controllers that learn: where learners and linear systems meet."""
