"""Programs for working on tokenloom. They are not shipped."""
