"""What one click may ask of the machine. Whoever can open the page shares it."""

MOST_PICTURES = 100
MOST_PIXELS = 2**22  # of a batch of more than one picture
MOST_STEPS = 100
MOST_GUIDANCE = 10
MOST_ENLARGEMENT = 2  # of each side, over the size that the model learnt
MOST_FRAMES = 32
MOST_SEED = 2**53 - 1  # a browser's numbers are exact up to here
MOST_PROMPT_CHARACTERS = 1000
MOST_UPLOAD_MEGABYTES = 20
MOST_UPLOAD_PIXELS = 50_000_000
MOST_WAITING = 32  # clicks in the queue
KEPT_BATCHES = 200
KEPT_UPLOAD_SECONDS = 3600
