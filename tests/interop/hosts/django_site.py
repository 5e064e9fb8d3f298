"""A Django project in one file."""

import service
from django.conf import settings
from django.core.wsgi import get_wsgi_application
from django.http import JsonResponse, StreamingHttpResponse
from django.urls import path

turns = {}


def ask(request):
    return JsonResponse({"text": service.agent.run_sync("nap").text})


def stream(request, prompt):
    def lines():
        with service.agent.open_turn_sync(prompt) as turn:
            turns[prompt] = turn
            for event in turn:
                yield type(event).__name__ + "\n"

    return StreamingHttpResponse(lines())


def chatter(request):
    """A WSGI server learns that its client has gone only from a write that fails."""

    def lines():
        with service.agent.open_turn_sync("hang") as turn:
            next(event for event in turn if type(event).__name__ == "CustomEvent")
            while True:
                yield "hanging\n"

    return StreamingHttpResponse(lines())


def stop(request):
    turns["hang"].stop("button")
    return JsonResponse({})


def refusals(request):
    return JsonResponse(service.refusals(), safe=False)


def state(request):
    return JsonResponse({"cleaned": service.cleaned, "left": service.left_behind()})


urlpatterns = [path(view.__name__, view) for view in (ask, chatter, stop, refusals, state)]
urlpatterns.append(path("stream/<prompt>", stream))
settings.configure(ROOT_URLCONF=__name__, ALLOWED_HOSTS=["127.0.0.1"], SECRET_KEY="test")
application = get_wsgi_application()
