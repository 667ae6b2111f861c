"""Every call that differs between operating systems, by what it is for. Another system is added here."""
