from blurguard.segmentation.head_masks import HeadMaskConfig, build_mask_shape

FACE_BOX = (0, 0, 40, 50)


def test_shape_grows_with_face_size_and_along_velocity():
    stationary = build_mask_shape(FACE_BOX, is_face=True)
    moving = build_mask_shape(FACE_BOX, is_face=True, velocity=(600, 0))
    assert moving.rx > stationary.rx + 10 and moving.ry == stationary.ry
    assert build_mask_shape((0, 0, 400, 500), is_face=True).rx > 9 * stationary.rx


def test_shape_follows_config():
    config = HeadMaskConfig(radius_x_face_widths=1.5)
    assert build_mask_shape(FACE_BOX, is_face=True, config=config).rx == 60
