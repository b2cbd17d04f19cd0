"""From a request to a job that ranks can run: the stored run, the model, the data, and the plan."""
