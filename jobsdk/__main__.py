from jobsdk.cli import app

app(prog_name="jobsdk")
