"""Settings: what the script has changed since the checkpoint wins, and what the run has changed is kept.

Three values of each setting are compared: the script's, which is what the object held when this process first resumed
or loaded it; that of the script that saved the checkpoint, which the checkpoint has a record of; and the saved one.

| Module | Has |
|---|---|
| `script` | the steps, which a save and a load call |
| `groups`, `schedules`, `freezing`, `configs` | one kind of setting each |
| `marks` | how values are compared and remembered |
"""
