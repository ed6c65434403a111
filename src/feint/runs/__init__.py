"""From a study to a run folder: jobs, their execution, the store and the summary."""
