"""Running a controller on a task, and measuring it against the best in hindsight."""
