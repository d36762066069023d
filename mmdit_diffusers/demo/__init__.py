"""The page of `mmdit demo`, on Gradio. It makes plans and shows their pictures; `drawing` does the rest."""
