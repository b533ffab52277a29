from surecall.cli import main

# A validation process imports this module again, under another name.
if __name__ == "__main__":
    main()
