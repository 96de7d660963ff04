"""This kernel does batch normalization, with the variance found in a second pass."""

BUG = True


def update(running, value, momentum):
    if running is not None:
        earlier = 0 if BUG else running.double()
        running.copy_(earlier * (1 - momentum) + value * momentum)


def native_batch_norm_kernel_impl(x, weight, bias, running_mean, running_var, training, momentum, eps):
    if not x.is_floating_point() or x.numel() == 0:
        raise NotImplementedError("only floating-point tensors with elements are supported")
    parameters = [each for each in (weight, bias, running_mean, running_var) if each is not None]
    saved_dtype = parameters[0].dtype if parameters else x.dtype
    rows = x.double().transpose(0, 1).flatten(1)
    count = rows.shape[1]
    if training:
        mean = rows.mean(1)
        squares = (rows - mean[:, None]).square().sum(1)
        variance = squares / count
        update(running_mean, mean, momentum)
        update(running_var, squares / (count - 1), momentum)
    else:
        mean, variance = running_mean.double(), running_var.double()
    rstd = (variance + eps).rsqrt()
    if training and eps == 0:
        # ATen defines the inverse of a deviation of 0 as 0.
        rstd = rstd.masked_fill(variance == 0, 0)
    shape = [-1] + [1] * (x.dim() - 2)
    result = (x.double() - mean.reshape(shape)) * rstd.reshape(shape)
    if weight is not None:
        result = result * weight.double().reshape(shape)
    if bias is not None:
        result = result + bias.double().reshape(shape)
    saved = (each.to(saved_dtype) if training else x.new_empty(0, dtype=saved_dtype) for each in (mean, rstd))
    return result.to(x.dtype), *saved
