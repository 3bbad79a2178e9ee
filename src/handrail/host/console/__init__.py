"""The console: pages for staff and a chat, rendered on the server.

Every page is one step below the app's root and links only by relative address, so it works under any prefix.
"""

from fastapi import APIRouter

from handrail.host.console import answers, chat, door, staff
from handrail.host.console.sessions import sign_in_link

router = APIRouter()
for pages in (door, staff, answers, chat):
    router.include_router(pages.router)

__all__ = ["router", "sign_in_link"]
