"""`model.center_crop`, and the random crops that it gives with a shift."""

import pytest
import torch

from capsnet import CapsNet
from pipeline.config.schema import Augment
from pipeline.data.augment import draw_warps, warp_images

SETTINGS = {"conv_channels": 4, "primary_types": 2, "decoder": "none"}


def test_cropping_network_equals_a_network_on_cropped_images():
    cropping_net = CapsNet((1, 48, 40), 5, center_crop=32, **SETTINGS)
    net = CapsNet((1, 32, 32), 5, **SETTINGS)
    net.load_state_dict(
        dict(zip(net.state_dict(), cropping_net.state_dict().values(), strict=True))
    )
    images = torch.rand(3, 1, 48, 40)
    expected = net(images[:, :, 8:40, 4:36]).capsules
    torch.testing.assert_close(cropping_net(images).capsules, expected, rtol=1e-3, atol=1e-7)


def test_shift_and_center_crop_give_every_crop_offset_without_padding():
    crop = CapsNet((1, 48, 48), 5, center_crop=32, **SETTINGS).conv[0]
    image = torch.arange(48.0 * 48).view(1, 1, 48, 48)
    augment = Augment(shift=0.167, whole_pixels=True)
    warps = draw_warps(300, augment, (48, 48), torch.Generator().manual_seed(0))
    crops = crop(warp_images(image.expand(300, -1, -1, -1), warps)).round()
    corners = crops[:, :, :1, :1]
    assert (crops - corners == image[:, :, :32, :32]).all()
    assert set((corners // 48).flatten().tolist()) == set(range(17))
    assert set((corners % 48).flatten().tolist()) == set(range(17))


@pytest.mark.parametrize(("side", "message"), [(49, "exceeds the 48×48"), (12, "kernels fit")])
def test_invalid_center_crop_is_rejected(side, message):
    with pytest.raises(ValueError, match=message):
        CapsNet((1, 48, 48), 5, center_crop=side, **SETTINGS)
