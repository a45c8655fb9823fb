"""The mails that tell a tenant what has happened: who gets them, what they say, and their delivery."""
