"""`headrace doctor`: tests this machine with one model, and reports what a bug report needs."""
