"""The Prefect server, its UI and the deployments."""
