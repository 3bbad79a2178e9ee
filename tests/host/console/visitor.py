"""A browser with no script: it keeps cookies, follows redirects and sends forms."""

import html
import re

import httpx

from handrail.host import Caller, Tokens
from handrail.host.console import sign_in_link

STAFF = Caller("lead", ["operate"])
CUSTOMER = Caller("ada", ["submit", "read", "approve"])


class Visitor(httpx.AsyncClient):
    def __init__(self, app, base_url="http://console.test"):
        super().__init__(transport=httpx.ASGITransport(app), base_url=base_url, follow_redirects=True)

    async def by_link(self, runtime, caller=STAFF, **options):
        await self.get(await sign_in_link(runtime, str(self.base_url), caller, **options))
        return self

    async def by_token(self, runtime, caller):
        await self.submit("sign-in", token=await Tokens(runtime).create(caller))
        return self

    async def csrf(self):
        return re.search(r'name="csrf" value="(\w+)"', (await self.get("sign-in")).text)[1]

    async def submit(self, page, **fields):
        return await self.post(page, data={"csrf": await self.csrf(), **fields})

    async def read(self, page, **query):
        response = await self.get(page, params=query or None)
        assert response.status_code == 200, words(response)
        return words(response)


def words(response):
    return " ".join(html.unescape(re.sub(r"<[^>]*>", " ", response.text)).split())


def link(response, label):
    found = re.search(rf'href="([^"]*)">{label}</a>', response.text)
    return found and html.unescape(found[1])
