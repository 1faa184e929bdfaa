from resrun.cli.main import resrun

resrun()
