"""`kernelgate index`: static package indexes of verified releases, and a front page that helps to choose one."""
