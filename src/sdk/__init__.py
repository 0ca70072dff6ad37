"""What users touch: the engines, streams, bulk calls, batch files and the command line."""
