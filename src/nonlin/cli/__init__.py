"""The command line. `app` holds the commands and their options; each other module does the work of one."""
