"""Programs that a backend starts. Installed as `jobsdk.entrypoints`."""
