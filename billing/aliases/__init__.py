"""Other names for served models. They are in the database so that no command stores one by mistake."""
