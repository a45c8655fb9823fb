from saltgate.engine.garbage import making_permanent_objects

with making_permanent_objects():
    from saltgate.engine.process.main import main

main()
