"""Read a page with GLM-OCR: python read_page.py [IMAGE] [--model MODEL]"""

import argparse

from PIL import Image, ImageDraw

import mlx_runner

parser = argparse.ArgumentParser()
parser.add_argument("image", nargs="?", help="a scan, a screenshot or a photograph")
parser.add_argument("--model", default="glm-ocr")
arguments = parser.parse_args()

page = arguments.image
if page is None:  # Then draw one. A path, bytes and a PIL image all do.
    page = Image.new("RGB", (560, 168), "white")
    ImageDraw.Draw(page).text((24, 24), "Invoice 1042\n3 notebooks: 12.60", "black", font_size=44)

# GLM-OCR knows a few fixed prompts. Others are "Table Recognition:" and "Formula Recognition:".
content = [{"type": "image", "image": page}, {"type": "text", "text": "Text Recognition:"}]

with mlx_runner.load(arguments.model) as model:
    for chunk in model.chat([{"role": "user", "content": content}]):
        print(chunk.text, end="", flush=True)
    print()
