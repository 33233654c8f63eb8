"""The endpoints of OpenAI's protocol. In them, a model is a route."""
