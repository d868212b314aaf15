from hypothesis import settings

# pytest tests/dims --hypothesis-profile=dims-long
settings.register_profile("dims-long", max_examples=3000)
